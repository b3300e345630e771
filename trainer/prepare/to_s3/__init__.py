"""`prepare --out s3://...`. Workers share nothing but the bucket, and the work has two passes.

1. The inputs are divided into *bundles* of files. Each bundle is tokenized into *spills*, which are hidden objects.
2. The spills are joined in their order into *parts*, which are large pairs of token files.

Spills are small, so any number of workers find work, and a lost worker loses little. The content of each spill and part
follows from its name. So a task may run twice, and a listing shows what is left to do.
"""
