"""Reads the settings for the service, the credentials and the local cache."""

import errno
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from casstore._backends.bucket import profiles
from casstore._backends.bucket.library import obstore
from casstore._runtime.files import is_full
from casstore._runtime.process import PerProcess

_DEFAULT_CACHE_BYTES = 10 << 30
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_"}
# obstore ignores these variables once it is passed any client option, so they are read here.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "default_content_type", "user_agent"),
    *("connect_timeout", "read_timeout", "timeout", "randomize_addresses"),
    *("http1_only", "http2_only", "http2_max_frame_size", "http2_keep_alive_while_idle"),
    *("http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_STS_ENDPOINT")  # botocore does not read the second
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


def _variable(*names: str) -> str:
    """Return the first of these environment variables that is not empty, or ""."""
    return next(filter(None, map(os.environ.get, names)), "")


def _is_true(text: str) -> bool:
    return text.lower() in ("1", "true", "on", "yes", "y")


class Service:
    """The settings of one bucket's service. The endpoint is fixed when the store is opened."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.scheme, _, rest = location.partition("://")
        self.bucket, _, self._prefix = rest.partition("/")
        given = {key: _variable(_PREFIXES[self.scheme] + key.upper()) for key in _CLIENT_OPTIONS}
        self._client_options: dict[str, Any] = {key: text for key, text in given.items() if text}
        self._config: dict[str, Any] = {}
        self._provider = PerProcess(self._find_credentials)
        self.endpoint = self._read_aws() if self.scheme == "s3" else _variable("GOOGLE_BASE_URL")
        # Like other S3 clients, allow a plain HTTP endpoint unless the user forbids it.
        if self.endpoint.startswith("http://") and not _is_true(
            self._client_options.setdefault("allow_http", "true")
        ):
            raise ValueError(f"{_PREFIXES[self.scheme]}ALLOW_HTTP forbids {self.endpoint}")

    def _read_aws(self) -> str:
        """Read the AWS settings, and return the endpoint.

        The variables are read here first, because botocore is optional and lacks some of them.
        """
        profile = profiles.settings(self.location)

        def setting(key: str, *variables: str) -> str:
            return _variable(*variables) or profile.get(key) or ""

        endpoint = setting(
            "endpoint_url", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
        )
        if endpoint and not endpoint.startswith(("http://", "https://")):
            raise ValueError(f"the endpoint {endpoint!r} must start with https:// or http://")
        found = {
            "aws_endpoint_url_s3": endpoint,
            "region": setting("region", "AWS_REGION", "AWS_DEFAULT_REGION"),
            "metadata_endpoint": setting(
                "ec2_metadata_service_endpoint",
                *("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"),
            ).rstrip("/"),
        }
        self._config = {key: text for key, text in found.items() if text}
        if bundle := setting("ca_bundle", "AWS_CA_BUNDLE"):
            try:
                self._client_options["root_certificate"] = Path(bundle).expanduser().read_bytes()
            except OSError as error:
                raise ValueError(
                    f"the CA bundle {bundle} cannot be read: {error.strerror}"
                ) from None
        return endpoint

    def connect(self, retries: dict[str, Any], client_options: dict[str, Any]) -> Any:
        """Return a new obstore store. Options in the environment override `client_options`."""
        options = {
            "prefix": self._prefix or None,
            "client_options": client_options | self._client_options,
            "retry_config": retries,
        }
        try:
            if self.scheme == "gs":
                return obstore()._store.GCSStore(self.bucket, **options)
            return obstore()._store.S3Store(
                self.bucket,
                credential_provider=self._provider(),
                disable_bulk_delete=True,  # only a plain DELETE takes If-Match
                unsigned_payload=False,  # the service checks each upload against the signed SHA-256
                **self._config,
                **options,
            )
        except obstore().exceptions.BaseError as error:
            reason = " ".join(str(error).partition("Debug source:")[0].split())
            raise ValueError(f"a setting for {self.location} is wrong: {reason}") from None

    def only_if(self, e_tag: str | None, version: str | None) -> dict[str, str]:
        """Return the header that makes a delete conditional."""
        if self.scheme == "gs":
            return {"x-goog-if-generation-match": str(version)}
        return {"If-Match": str(e_tag)}

    def _find_credentials(self) -> profiles.Credentials | None:
        """Return a profile's credentials, or None if obstore should find credentials itself."""
        if _variable(*_KEY_VARIABLES) or _is_true(_variable("AWS_SKIP_SIGNATURE")):
            return None
        if found := profiles.credentials(self.location, self._config.get("region")):
            return found
        if _variable(*_ROLE_VARIABLES):
            return None
        if profiles.selected_name() and not profiles.has_botocore():
            raise profiles.no_credentials(self.location, "a profile needs boto3: install it")
        if _is_true(_variable("AWS_EC2_METADATA_DISABLED")):
            advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use a profile and boto3"
            raise profiles.no_credentials(self.location, advice)
        return None


def cache_bytes() -> int:
    text = os.environ.get("CASSTORE_CACHE_BYTES") or str(_DEFAULT_CACHE_BYTES)
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"CASSTORE_CACHE_BYTES must be a whole number of bytes, not {text!r}")
    return int(text)


def cache_folder() -> str:
    """Find or create the cache's folder. It is created private, since it holds a bucket's data."""
    if configured := os.environ.get("CASSTORE_CACHE_DIR"):
        _make_private(folder := os.path.abspath(os.path.expanduser(configured)))
        return folder
    default = ""
    with suppress(OSError, RuntimeError):  # a container's home is often read-only or missing
        default = os.path.abspath(str(platformdirs.user_cache_dir("casstore")))
        if not _make_private(default) or os.access(default, os.W_OK):
            return default
    fallback = os.path.join(tempfile.gettempdir(), f"casstore-{os.getuid()}")
    if not _make_private(fallback) and default:
        return default  # another user could create the fallback before there is room for ours
    status = os.lstat(fallback)
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        problem = "The cache's folder is not a folder that you own: set CASSTORE_CACHE_DIR"
        raise PermissionError(errno.EACCES, problem, fallback)
    return fallback


def _make_private(folder: str) -> bool:
    """Create a private folder. Return False if the disk is full: it is then created on use."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        if not is_full(error):
            raise
        return False
    return True
