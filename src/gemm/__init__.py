"""The vocabulary: problems, data types, GPUs and search options, as frozen records."""
