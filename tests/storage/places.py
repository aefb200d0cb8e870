"""A store's files as another program sees them, in a directory or in a bucket."""

from pathlib import Path

BUCKET = "stores"


class InDirectory:
    def __init__(self, root):
        self.root, self.location = Path(root), str(root)

    def paths(self, tree=""):
        found = (path for path in (self.root / tree).rglob("*") if path.is_file())
        paths = (str(path.relative_to(self.root)) for path in found)
        return sorted(path for path in paths if not path.startswith("locks/"))

    def read(self, path):
        return (self.root / path).read_bytes()

    def write(self, path, data):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(data)

    def remove(self, path):
        (self.root / path).unlink()


class InBucket:
    def __init__(self, client, prefix):
        self.client, self.prefix, self.location = client, prefix, f"s3://{BUCKET}/{prefix}"

    def paths(self, tree=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{self.prefix}/{tree}"
        )
        keys = (each["Key"] for page in pages for each in page.get("Contents", ()))
        return sorted(key[len(self.prefix) + 1 :] for key in keys if not key.endswith("/"))

    def read(self, path):
        return self.client.get_object(Bucket=BUCKET, Key=f"{self.prefix}/{path}")["Body"].read()

    def write(self, path, data, **options):
        self.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{path}", Body=data, **options)

    def remove(self, path):
        self.client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{path}")


def spoiled(data):
    at = len(data) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def spoil(place, path, **options):
    place.write(path, spoiled(place.read(path)), **options)
