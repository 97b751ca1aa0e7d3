"""S3: parallel multipart uploads from memory, parallel ranged reads, conditional commits."""

from ckptmgr.storage.s3.folder import S3Folder

__all__ = ["S3Folder"]
