#!/usr/bin/env bash
# Provides the tests' S3 server: MinIO from PATH or conda-forge, or else moto.
set -euo pipefail
python=$1

if command -v minio >/dev/null || [ -x .minio/bin/minio ]; then
  exit 0
fi
for tool in micromamba mamba conda; do
  if command -v "$tool" >/dev/null; then
    "$tool" create --yes --quiet --prefix "$PWD/.minio" --override-channels -c conda-forge \
      minio-server && exit 0
  fi
done
if [ -n "${CKPTMGR_REQUIRE_MINIO:-}" ]; then
  echo "MinIO is required. Put minio, micromamba or conda on PATH." >&2
  exit 1
fi
echo "MinIO is not available, so the S3 tests use moto, which does not check checksums or keys."
"$python" -m pip install --quiet "moto[server]"
