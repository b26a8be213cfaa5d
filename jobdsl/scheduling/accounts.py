"""Users, groups, permissions and authentication tokens."""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import msgspec

from jobdsl.errors import Error, Refused, suggest_name
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.records import ADMIN, SYSTEM_PRIORITY, Account, Action, Job, Options, Permission, Run


@dataclass(slots=True)
class Caller:
    """The authenticated sender of a request: a user, and the run that it came from, if any."""

    user: Account
    permissions: set[Permission]
    get_jobs_by_name: Callable[[str], list[Job]]
    run: Run | None = None

    @property
    def name(self) -> str:
        """The user's name."""
        return self.user.name

    @property
    def owner_filter(self) -> str:
        """The only owner whose jobs and runs the caller may control, or an empty string for a manager."""
        return "" if "MANAGE_JOBS" in self.permissions else self.name

    @property
    def principals(self) -> set[str]:
        """The names of the user and of their groups."""
        return {self.name, *self.user.groups}

    def can_read(self, target: Job | Run) -> bool:
        """Return whether the caller controls `target`, or is among its `users`.

        A job's current `users` apply to all its runs, so removing a user also revokes access to earlier runs.
        """
        if self.owner_filter in ("", target.owner):
            return True
        if isinstance(target, Job) or target.origin == "submit":
            return not self.principals.isdisjoint(target.options.users)
        return any(job.owner == target.owner and self.can_read(job) for job in self.get_jobs_by_name(target.name))

    def require_read(self, target: Job | Run) -> None:
        """Raise `Refused` unless the caller can read `target`."""
        if not self.can_read(target):
            self.require_control(target, "read")

    def require(self, permission: Permission, action: str) -> None:
        """Raise `Refused` unless the caller has `permission`. `action` describes the request in the message."""
        if permission not in self.permissions:
            raise Refused(f"{self.name} needs the permission {permission} to {action}.")

    def require_admin(self, action: str) -> None:
        """Raise `Refused` for `action` unless the caller is an administrator."""
        if not self.user.is_admin:
            raise Refused(f"Only an administrator can {action}.")

    def require_control(self, target: Job | Run, action: str) -> None:
        """Raise `Refused` for `action` unless the caller owns `target` or is a manager."""
        if target.owner != self.name:
            self.require("MANAGE_JOBS", f"{action} '{target.name}', which belongs to {target.owner}")

    def require_ownership(self, job: Job, action: str) -> None:
        """Raise `Refused` for `action` unless the caller owns `job`. Being a manager is not sufficient."""
        if job.owner != self.name:
            raise Refused(f"'{job.name}' belongs to {job.owner}, and only its owner can {action}.")


class Accounts:
    """The users and groups of a home, and the tokens that authenticate a login or a run."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.all = {account.name: account for account in live.repair.load(Account, _make_locked_account)}
        self.all.setdefault(ADMIN, Account(ADMIN, is_admin=True, max_parallelism=64))

    def get(self, name: str, is_group: bool | None = False) -> Account:
        """Return the user `name`, the group if `is_group`, or either if it is None. Raise `Error` if there is none."""
        account = self.all.get(name)
        if account is None or is_group not in (None, account.is_group):
            account_kind = {None: "user or group", False: "user", True: "group"}[is_group]
            raise Error(f"There is no {account_kind} '{name}'.{suggest_name(name, self.all.keys() - {name})}")
        return account

    def save(self, account: Account) -> None:
        """Store a new or changed `account`."""
        self.all[account.name] = account
        self._live.store.put(account.name, account)

    def delete(self, account: Account) -> None:
        """Delete `account`. The caller must remove its memberships."""
        del self.all[account.name]
        self._live.store.remove(account.name, Account)

    def record_action(self, caller: Caller, action: str, target: str = "") -> None:
        """Append `action` by `caller` on `target` to the audit log."""
        self._live.store.record_action(Action(self._live.clock(), caller.name, action, target))

    def login(self, name: str, password: str) -> str:
        """Return the token of the user `name`. Raise `Refused` unless `password` is correct."""
        user = self.all.get(name)
        if user is None or user.is_group or (user.password and not verify_password(password, user.password)):
            raise Refused("The user name or password is wrong.")
        return self.make_user_token(user)

    def make_user_token(self, user: Account) -> str:
        """Return the token of `user`. Any host can verify it, and a password change invalidates it."""
        return f"{user.name}:{self._compute_signature(f'{user.name}:{user.password}')}"

    def make_run_token(self, run: Run) -> str:
        """Return the token that authenticates requests from the current attempt of `run`."""
        message = f"run {run.number} attempt {run.attempt}" if run.attempt > 1 else f"run {run.number}"
        return f"{run.number}:{self._compute_signature(message)}"

    def identify(self, user_token: str, run_token: str) -> Caller:
        """Return the caller that `user_token` and `run_token` identify, or raise `Refused`.

        Without tokens the caller is the administrator, unless that account has a password.
        """
        run = self._authenticate_run(run_token) if run_token else None
        if user_token:
            user = self.all.get(user_token.rpartition(":")[0])
            if user is None or user.is_group or not _compare_secrets(user_token, self.make_user_token(user)):
                raise Refused("You are not logged in. Call login(user, password).")
        elif run:
            user = self.get(run.owner)
        else:
            user = self.all[ADMIN]
            if user.password:
                raise Refused("This home has a password. Call login(user, password), or set JOBDSL_USER.")
        return Caller(user, self.compute_permissions(user), self._live.get_jobs_by_name, run)

    def compute_permissions(self, user: Account) -> set[Permission]:
        """Return the permissions granted to `user` or their groups, minus those denied to any of them."""
        if user.is_admin:
            return {"MANAGE_JOBS", "PURGE_JOBS"}
        principals = [user, *(self.all[group] for group in user.groups)]
        granted = {permission for principal in principals for permission in principal.granted}
        denied = {permission for principal in principals for permission in principal.denied}
        return granted - denied

    def clamp_options(self, options: Options, owner: str) -> Options:
        """Return `options` with the priority and parallelism clamped to the limits of `owner`."""
        user = self.all[owner]
        priority = SYSTEM_PRIORITY if options.system else min(options.priority, user.max_priority)
        parallelism = min(max(options.parallelism, 1), user.max_parallelism)
        return msgspec.structs.replace(options, priority=priority, parallelism=parallelism)

    def _authenticate_run(self, token: str) -> Run:
        number = token.partition(":")[0]
        run = self._live.runs.get(int(number)) if number.isdecimal() and len(number) < 20 else None
        if run is None or not _compare_secrets(token, self.make_run_token(run)):
            raise Refused("The run that this process belongs to has ended.")
        return run

    def _compute_signature(self, text: str) -> str:
        return hashlib.blake2b(text.encode(), key=self._live.totals.secret, digest_size=16).hexdigest()


def _make_locked_account(name: str) -> Account:
    """Return the fallback for the damaged account `name`: no password matches, and every permission is denied."""
    password = hash_password(secrets.token_hex(32))
    return Account(name, is_admin=name == ADMIN, password=password, denied=set(get_args(Permission)))


def hash_password(password: str, salt: str = "") -> str:
    """Return the stored hash of `password`, with a random salt unless `salt` is provided."""
    salt = salt or secrets.token_hex(16)
    digest = hashlib.scrypt(password.encode(), salt=salt.encode(), n=2**15, r=8, p=1, maxmem=2**26)
    return f"scrypt${salt}${digest.hex()}"


def verify_password(password: str, password_hash: str) -> bool:
    """Return whether `password_hash` is the stored hash of `password`."""
    return _compare_secrets(hash_password(password, password_hash.split("$")[1]), password_hash)


def _compare_secrets(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(), expected.encode())
