"""Reads the profiles in `~/.aws` through botocore. Without botocore, profiles are ignored."""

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


def selected_name() -> str | None:
    return os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE")


def has_botocore() -> bool:
    return optional_module("botocore.session") is not None


@contextmanager
def _session(location: str) -> Iterator[Any]:
    """Yield a botocore session, or None if botocore is missing or there is no profile to read.

    Importing botocore is slow, so it is avoided where possible.
    """
    paths = (os.path.expanduser(os.path.expandvars(os.getenv(*item))) for item in _FILES.items())
    if not (selected_name() or any(map(os.path.isfile, paths))) or not has_botocore():
        yield None
        return
    from botocore import exceptions, session

    try:
        yield session.Session()
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        problem = f"the profile {selected_name() or 'default'!r} cannot be used ({error})"
        raise no_credentials(location, problem) from None


def settings(location: str) -> dict[str, str | None]:
    """Return the settings that botocore resolves for the selected or the default profile."""
    with _session(location) as session:
        if session is None:
            return {}
        keys = "region", "ca_bundle", "ec2_metadata_service_endpoint"
        resolved = {key: session.get_config_variable(key) for key in keys}
        # botocore's own lookup of the endpoint is private, and runs only when it builds a client.
        if not session.get_config_variable("ignore_configured_endpoint_urls"):
            profile = session.get_scoped_config()
            services = session.full_config.get("services", {}).get(profile.get("services"), {})
            resolved["endpoint_url"] = (profile | services.get("s3", {})).get("endpoint_url")
        return resolved


class Credentials:
    """A credential provider for obstore. Keys expire in a second, so botocore can renew them."""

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
        # Leave the instance's role to obstore, whose retries cope with many ranks on one machine.
        session.get_component("credential_provider").remove("iam-role")
        return None if (found := session.get_credentials()) is None else Credentials(found)
