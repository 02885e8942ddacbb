//! Entry points for fuzz targets and benchmarks.
