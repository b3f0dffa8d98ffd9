"""The schedule rules: each decides the tiles, threads and packed weights of one kind of kernel."""
