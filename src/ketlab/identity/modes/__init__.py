"""The registry of identity modes. Each mode module exports its class as `MODE`."""

import importlib

from ketlab.errors import SettingError
from ketlab.identity.caller import IdentityMode
from ketlab.settings import Settings, read_environment

# Keyed by the value of TIANYAN_IDENTITY_MODE. A module is imported only when it is needed.
_MODE_MODULES = {
    "direct_sdk": "ketlab.identity.modes.direct_sdk",
    "multi_tenant": "ketlab.identity.modes.multi_tenant",
    "single_user": "ketlab.identity.modes.single_user",
}
MODE_NAMES = list(_MODE_MODULES)


def load_mode_class(name: str) -> type[IdentityMode]:
    """Import and return the class of the mode `name`, which must be in MODE_NAMES."""
    mode_class: type[IdentityMode] = importlib.import_module(_MODE_MODULES[name]).MODE
    return mode_class


def list_secret_variables() -> set[str]:
    """Return the names of the environment variables that hold any mode's secrets."""
    return {
        variable for name in MODE_NAMES for variable in load_mode_class(name).generate_secrets()
    }


def list_server_secrets(settings: Settings) -> list[str]:
    """Return the configured values of the modes' secrets and of the single user's Tianyan key."""
    variables = list_secret_variables() | {settings.get_variable_name("open_id")}
    return [
        value
        for variable, value in read_environment().items()
        if variable in variables and not variable.endswith("_VERSION")  # a key's number is public
    ]


def select_mode_class(settings: Settings) -> type[IdentityMode]:
    """Return the class of the configured mode, which defaults to `single_user`."""
    name = settings.identity_mode or "single_user"
    if name not in MODE_NAMES:
        raise SettingError("TIANYAN_IDENTITY_MODE", f"must be one of {', '.join(MODE_NAMES)}")
    mode_class = load_mode_class(name)
    if mode_class.has_many_callers:
        settings.reject_single_user_keys()
    return mode_class
