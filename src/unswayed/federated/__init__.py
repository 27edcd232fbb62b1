"""Training across clients, some of whom lie."""
