"""Keeps a downloaded run from choosing the code that is imported, or the files that are used.

Each checkpoint's settings are signed with a secret key in the user's data directory. Without a
valid signature, any setting that names a module, a file or a constructor argument must be retyped.
"""

import hmac
import json
import os
import secrets
import shlex
import tempfile
from contextlib import suppress
from typing import Any

from platformdirs import user_data_path

from .env_config import FACTORY_ID, PLAIN_ID
from .errors import UsageError
from .flags import RunArgs, Scope, format_flag, get_flag_names

KEY_BYTES = 32


def sign_settings(settings: dict[str, Any]) -> str | None:
    """Returns None if the key can be neither read nor created, or is too short."""
    try:
        path = user_data_path("plainrl") / "secret_key"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:  # mode 600
                file.write(secrets.token_bytes(KEY_BYTES))
                with suppress(FileExistsError):  # a concurrent run created it first
                    os.link(file.name, path)
        key, message = path.read_bytes(), json.dumps(settings, sort_keys=True, default=str).encode()
    except (OSError, RuntimeError):  # the latter if the user has no home directory
        return None
    return hmac.new(key, message, "sha256").hexdigest() if len(key) >= KEY_BYTES else None


def format_env_flags(args: RunArgs) -> list[str]:
    """The words that confirm the settings of an unsigned run."""
    words = ["--env-kwargs", args.env_kwargs] if args.env_kwargs != "{}" else []
    for name in reversed(get_flag_names(type(args), Scope.IMPORT)):
        if value := getattr(args, name):
            words[:0] = [format_flag(name), *([value] if isinstance(value, str) else value)]
    return words


def require_trusted_settings(typed: RunArgs, merged: RunArgs) -> None:
    """Raises if an unsigned checkpoint has added an unsafe setting to the `typed` ones."""
    ids = {name: getattr(merged, name) for name in get_flag_names(type(typed), Scope.IMPORT)}
    has_safe_ids = all(
        isinstance(value, str) and PLAIN_ID.fullmatch(value)
        for name, value in ids.items()
        if value
        and not typed.is_explicit(name)
        and not (name == "env_id" and FACTORY_ID.fullmatch(value))
    )
    if not has_safe_ids or merged.env_kwargs != typed.env_kwargs:
        raise UsageError(
            "this run was not signed with your key, and its environment settings can run code; "
            f"if you trust them, add: {shlex.join(format_env_flags(merged))}"
        )
