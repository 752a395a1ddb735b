"""Files on disk: the cache, downloads and Parquet tables."""
