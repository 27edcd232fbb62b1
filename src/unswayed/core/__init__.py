"""Small pieces that every other layer shares."""
