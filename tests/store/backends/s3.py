import uuid
from contextlib import contextmanager

from tenure.adapters.s3 import S3Blobs


@contextmanager
def blobs(request):
    for name, value in request.getfixturevalue("s3_server").env.items():
        request.getfixturevalue("monkeypatch").setenv(name, value)
    yield S3Blobs(f"s3://tenure/{uuid.uuid4().hex}")
