"""Handlers for users, groups and permissions."""

import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobdsl.errors import Error, Refused
from jobdsl.scheduling import requests
from jobdsl.scheduling.accounts import hash_password, verify_password
from jobdsl.scheduling.records import ADMIN, Account

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler


def get_caller_name(scheduler: Scheduler, request: requests.WhoAmI, caller: Caller) -> str:
    """Return the name of `caller`."""
    return caller.name


def list_accounts(scheduler: Scheduler, request: requests.ListAccounts, caller: Caller) -> list[Account]:
    """Return all accounts for an administrator, otherwise the account and groups of `caller`, without passwords."""
    accounts = scheduler.accounts.all.values()
    visible_names = {caller.name, *caller.user.groups}
    return [
        replace(account, password="") for account in accounts if caller.user.is_admin or account.name in visible_names
    ]


def create_account(scheduler: Scheduler, request: requests.CreateAccount, caller: Caller) -> None:
    """Create the user or group `request.name`."""
    accounts = scheduler.accounts
    account_kind = "group" if request.is_group else "user"
    caller.require_admin(f"create a {account_kind}")
    if not re.fullmatch(r"[^\W\d][\w.@-]{0,63}", request.name):
        raise Error(
            f"A {account_kind}'s name starts with a letter and has up to 64 letters, digits and the signs _ . @ -, "
            f"not {request.name[:80]!r}."
        )
    if request.name in accounts.all:
        raise Error(f"A user or group named '{request.name}' already exists.")
    related = [accounts.get(name, is_group=not request.is_group) for name in request.related]
    account = Account(request.name, request.is_group, request.is_admin, max_parallelism=64 if request.is_admin else 2)
    if request.is_group:
        for member in related:
            member.groups.add(account.name)
            accounts.save(member)
    else:
        account.password = _hash_new_password(request.password)
        account.groups = set(request.related)
    accounts.save(account)
    accounts.record_action(caller, f"create {account_kind}", account.name)


def delete_account(scheduler: Scheduler, request: requests.DeleteAccount, caller: Caller) -> None:
    """Delete the group or user `request.name`. Raise `Error` if the user owns a job or an active run."""
    accounts = scheduler.accounts
    live = scheduler.live
    account_kind = "group" if request.is_group else "user"
    caller.require_admin(f"delete a {account_kind}")
    account = accounts.get(request.name, request.is_group)
    if account.name == ADMIN:
        raise Error("The user admin cannot be deleted.")
    owned = {job.name for job in live.jobs.values() if job.owner == account.name and not job.deleted}
    owned |= {run.name for run in live.runs.values() if run.owner == account.name}
    if owned:
        raise Error(f"{account.name} still owns {', '.join(sorted(owned)[:10])}. Delete or cancel those first.")
    for member in [other for other in accounts.all.values() if account.name in other.groups]:
        member.groups.remove(account.name)
        accounts.save(member)
    accounts.delete(account)
    accounts.record_action(caller, f"delete {account_kind}", account.name)


def set_password(scheduler: Scheduler, request: requests.SetPassword, caller: Caller) -> str:
    """Set the password of `caller` or, for an administrator, of `request.user`.

    Return the caller's new token, or an empty string if it did not change.
    """
    if request.user:
        caller.require_admin("reset a password")
        if request.user == ADMIN and caller.name != ADMIN:
            raise Refused("Only admin can reset the password of admin.")
    elif caller.user.password and not verify_password(request.old, caller.user.password):
        raise Refused("The old password is wrong.")
    user = scheduler.accounts.get(request.user or caller.name)
    user.password = _hash_new_password(request.new)
    scheduler.accounts.save(user)
    scheduler.accounts.record_action(caller, "set password", user.name)
    return scheduler.accounts.make_user_token(user) if user is caller.user else ""


def set_membership(scheduler: Scheduler, request: requests.SetMembership, caller: Caller) -> None:
    """Add `request.users` to `request.groups`, or remove them if `request.member` is false."""
    caller.require_admin("change a group's members")
    groups = {scheduler.accounts.get(name, is_group=True).name for name in request.groups}
    for user in [scheduler.accounts.get(name) for name in request.users]:
        user.groups = user.groups | groups if request.member else user.groups - groups
        scheduler.accounts.save(user)
        scheduler.accounts.record_action(
            caller, f"{'add to' if request.member else 'remove from'} {', '.join(groups)}", user.name
        )


def set_permission(scheduler: Scheduler, request: requests.SetPermission, caller: Caller) -> None:
    """Grant, deny or revoke `request.permission`. An administrator cannot be denied one."""
    caller.require_admin(f"{request.setting} a permission")
    account = scheduler.accounts.get(request.account, is_group=None)
    if account.is_admin and request.setting == "deny":
        raise Error(f"{account.name} is an administrator, and cannot be denied {request.permission}.")
    account.granted.discard(request.permission)
    account.denied.discard(request.permission)
    if request.setting != "revoke":
        (account.granted if request.setting == "grant" else account.denied).add(request.permission)
    scheduler.accounts.save(account)
    scheduler.accounts.record_action(caller, f"{request.setting} {request.permission}", account.name)


def set_caps(scheduler: Scheduler, request: requests.SetCaps, caller: Caller) -> None:
    """Limit the priority and parallelism of the future runs of `request.user`."""
    caller.require_admin("set a user's limits")
    user = scheduler.accounts.get(request.user)
    user.max_priority = user.max_priority if request.priority is None else request.priority
    user.max_parallelism = request.parallelism or user.max_parallelism
    scheduler.accounts.save(user)
    scheduler.accounts.record_action(
        caller, f"cap priority at {user.max_priority}, parallelism at {user.max_parallelism}", user.name
    )


def _hash_new_password(password: str) -> str:
    if not password:
        raise Error("A password cannot be empty.")
    return hash_password(password)
