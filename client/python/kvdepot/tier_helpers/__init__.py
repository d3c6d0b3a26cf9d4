"""Helper processes that make Mooncake Store or S3 the daemon's cluster tier."""
