"""Files wherever they lie: folders on a disk or in S3, the Hugging Face hub, and the files that users bring."""
