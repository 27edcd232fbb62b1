"""CSV, TSV and Parquet tables."""
