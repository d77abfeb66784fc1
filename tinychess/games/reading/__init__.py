"""Readers that parse files, tables and data sets into batches of validated games."""
