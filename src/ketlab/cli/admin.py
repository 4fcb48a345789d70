"""`ketlab admin`: manage the tenants of a multi_tenant server. Runs on the server's host."""

import sqlite3
import sys
from argparse import Namespace

from ketlab.cli.flags import ACTIONS_REQUIRING_CONFIRM
from ketlab.errors import SettingError, UsageError
from ketlab.identity.backups import create_backup, verify_backup
from ketlab.identity.keys import API_KEY_PATTERN, Keyring, TenantSettings, generate_tenant_secrets
from ketlab.identity.modes import MODE_NAMES, load_mode_class
from ketlab.identity.tenants import TenantStore
from ketlab.settings import Settings, load_from_environment
from ketlab.storage import describe_storage_error

_MAX_NAME_LENGTH = 128


def _print_fields(**fields: object) -> None:
    print("\n".join(f"{name}: {value}" for name, value in fields.items()))


def _report_errors(messages: list[str]) -> int:
    """Print `messages` to standard error, and return exit status 1, or 0 if there are none."""
    for message in messages:
        print(f"ketlab: error: {message}", file=sys.stderr)
    return 1 if messages else 0


def _validate_display_name(raw_name: str) -> str:
    name = raw_name.strip()
    is_valid_text = 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()
    if not is_valid_text or API_KEY_PATTERN.search(name):
        raise UsageError(
            f"--name must be 1 to {_MAX_NAME_LENGTH} printable characters, and must not contain "
            "an API key"
        )
    return name


def _print_new_secrets(args: Namespace) -> None:
    if args.mode not in MODE_NAMES:
        raise UsageError(f"--mode must be one of {', '.join(MODE_NAMES)}, got {args.mode!r}")
    if args.key_version == 1:
        variables = {Settings.get_variable_name("identity_mode"): args.mode}
        variables |= load_mode_class(args.mode).generate_secrets()
    elif args.mode == "multi_tenant":
        variables = generate_tenant_secrets(args.key_version)
    else:
        raise UsageError(
            f"--key-version requires --mode multi_tenant; {args.mode} has no encryption keys"
        )
    print("\n".join(f"{name}={value}" for name, value in variables.items()))


def _run_tenant_action(args: Namespace, store: TenantStore) -> int:
    match args.action:
        case "create-user":
            tenant_id, api_key = store.create_tenant(_validate_display_name(args.name))
            _print_fields(tenant_id=tenant_id, api_key=api_key)
        case "list-users":
            for row in store.list_tenants():
                print(
                    f"tenant_id: {row['id']} name: {row['display_name']} status: {row['status']} "
                    f"auth_revision: {row['auth_revision']}"
                )
        case "disable-user" | "enable-user":
            status = "active" if args.action == "enable-user" else "disabled"
            store.set_status(args.tenant_id, status)
            _print_fields(tenant_id=args.tenant_id, status=status)
        case "rotate-key":
            api_key = store.rotate_key(args.tenant_id)
            _print_fields(tenant_id=args.tenant_id, api_key=api_key)
        case "revoke-key":
            store.revoke_key(args.tenant_id)
            _print_fields(tenant_id=args.tenant_id, key="revoked")
        case "backup":
            create_backup(store, args.output)
            _print_fields(backup=args.output)
        case "reencrypt":
            reencrypted_count, failed_tenant_ids = store.reencrypt_credentials()
            _print_fields(reencrypted=reencrypted_count, key_version=store.keyring.current_version)
            errors = [
                f"the Tianyan key of tenant {tenant_id} cannot be decrypted"
                for tenant_id in failed_tenant_ids
            ]
            return _report_errors(errors)
    return 0


def run_command(args: Namespace, settings: Settings) -> int:
    """Run the admin action `args.action`, and return the exit status."""
    if args.action == "generate-secrets":
        _print_new_secrets(args)
        return 0
    if args.action in ACTIONS_REQUIRING_CONFIRM and not args.confirm:
        raise UsageError(f"{args.action} requires --confirm; nothing was changed")
    if settings.identity_mode != "multi_tenant":
        raise SettingError("TIANYAN_IDENTITY_MODE", "must be multi_tenant, as on the server")
    settings.reject_single_user_keys()
    tenant_settings = load_from_environment(TenantSettings)
    if args.action == "verify-backup":
        summary, errors = verify_backup(args.input, Keyring(tenant_settings))
        _print_fields(**summary, result="damaged" if errors else "ok")
        return _report_errors(errors)
    if args.action in ("backup", "reencrypt") and not tenant_settings.database.is_file():
        variable = tenant_settings.get_variable_name("database")
        raise SettingError(variable, "no database exists at this path")
    # A backup is used to roll back an upgrade, so creating one must not migrate the schema.
    store = TenantStore.from_settings(tenant_settings, upgrade=args.action != "backup")
    try:
        return _run_tenant_action(args, store)
    except (OSError, sqlite3.Error) as error:
        return _report_errors([f"{args.action} failed: {describe_storage_error(error)}"])
    finally:
        store.database.close()
