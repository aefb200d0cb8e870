"""The profiles of the AWS tools, as boto3's core reads them. Without it, there are none."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from casstore._runtime.process import optional_module

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}


def no_credentials(location: str, advice: str) -> PermissionError:
    return PermissionError(errno.EACCES, f"There are no credentials: {advice}", location)


def chosen() -> str | None:
    return os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE")


def is_readable() -> bool:
    return optional_module("botocore.session") is not None


@contextmanager
def _session(location: str) -> Iterator[Any]:
    """A session of botocore, or None. It is slow to import, so only for files that exist."""
    paths = (os.path.expanduser(os.path.expandvars(os.getenv(*each))) for each in _FILES.items())
    if not (chosen() or any(map(os.path.isfile, paths))) or not is_readable():
        yield None
        return
    from botocore import exceptions, session

    try:
        yield session.Session()
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        problem = f"the profile {chosen() or 'default'!r} gives none ({error})"
        raise no_credentials(location, problem) from None


def settings(location: str) -> dict[str, str]:
    """Those of the chosen or the default profile, with the endpoint that it gives S3."""
    with _session(location) as session:
        if session is None:
            return {}
        profile = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        found: dict[str, str] = profile | services.get("s3", {})
        if session.get_config_variable("ignore_configured_endpoint_urls"):
            found.pop("endpoint_url", None)
        return found


class Credentials:
    """What obstore calls for keys. It keeps them only a moment: botocore knows when they expire."""

    refresh_threshold = timedelta(0)

    def __init__(self, source: Any) -> None:
        self._source = source

    def __call__(self) -> dict[str, Any]:
        keys = self._source.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + timedelta(seconds=1),
        }


def credentials(location: str, region: str | None) -> Credentials | None:
    with _session(location) as session:
        if session is None:
            return None
        session.set_config_variable("region", region)  # botocore does not read AWS_REGION
        # obstore asks the instance, with the retries that a machine of many ranks needs.
        session.get_component("credential_provider").remove("iam-role")
        return None if (found := session.get_credentials()) is None else Credentials(found)
