"""Built-ins for users, groups and permissions."""

from jobdsl.api.builtins.common import build_table, get_session
from jobdsl.errors import Error
from jobdsl.lang.interpreter import get_current_interpreter
from jobdsl.scheduling.records import Account
from jobdsl.values import BOOL, INT, LONG, STRING, Table, Tuple, Value, make_null, make_scalar
from jobdsl.values.arguments import as_strings
from jobdsl.values.registry import builtin


@builtin
def login(user_id: str, password: str) -> None:
    """Log in as `userId`. Any `password` is accepted for admin until one is set."""
    get_session().login(user_id, password)


@builtin
def logout(user_id: str = "", session_only: bool = True) -> None:
    """Log out until the next `login`. userId must be this session's own user, and sessionOnly must be true."""
    if not session_only or (user_id and user_id != get_session().whoami()):
        raise Error("Only this session's own login can be ended.")
    get_session().logout()


@builtin
def get_current_session_and_user() -> Tuple:
    """Return the session's ID, its user's name, and its client's address and port, which are null if it is local."""
    interpreter = get_current_interpreter()
    address, port = interpreter.context.client_address or ("", make_null(INT))
    return Tuple([make_scalar(LONG, interpreter.session_id), get_session().whoami(), address, port])


@builtin
def create_user(
    user_id: str, password: str, group_ids: Value = None, is_admin: bool = False, auth_mode: str = "sha256"
) -> None:
    """Create the user `userId` as a member of `groupIds`. `authMode` has no effect."""
    if auth_mode.lower() not in ("sha256", "scram"):
        raise Error(f"authMode must be sha256 or scram, not '{auth_mode}'.")
    get_session().create_user(user_id, password, _parse_names(group_ids, "groupIds"), is_admin)


@builtin
def delete_user(user_id: str) -> None:
    """Delete the user `userId`, who must own no jobs."""
    get_session().delete_user(user_id)


@builtin
def change_pwd(old_pwd: str, new_pwd: str) -> None:
    """Change the current user's password from `oldPwd` to `newPwd`."""
    get_session().change_password(old_pwd, new_pwd)


@builtin
def reset_pwd(user_id: str, new_pwd: str) -> None:
    """Set the password of `userId` to `newPwd`."""
    get_session().reset_password(user_id, new_pwd)


@builtin
def create_group(group_id: str, user_ids: Value = None) -> None:
    """Create the group `groupId` with the members `userIds`."""
    get_session().create_group(group_id, _parse_names(user_ids, "userIds"))


@builtin
def delete_group(group_name: str) -> None:
    """Delete the group `groupName`."""
    get_session().delete_group(group_name)


@builtin
def add_group_member(user_ids: list[str], group_ids: list[str]) -> None:
    """Add each of `userIds` to each of `groupIds`."""
    get_session().add_group_member(user_ids, group_ids)


@builtin
def delete_group_member(user_ids: list[str], group_ids: list[str]) -> None:
    """Remove each of `userIds` from each of `groupIds`."""
    get_session().delete_group_member(user_ids, group_ids)


@builtin
def grant(user_id: str, access_type: str, objs: Value = None) -> None:
    """Grant `accessType`, MANAGE_JOBS or PURGE_JOBS, to the user or group `userId`."""
    get_session().grant(user_id, _validate_permission_scope(access_type, objs))


@builtin
def deny(user_id: str, access_type: str, objs: Value = None) -> None:
    """Deny `accessType` to the user or group `userId`, even if a group grants it."""
    get_session().deny(user_id, _validate_permission_scope(access_type, objs))


@builtin
def revoke(user_id: str, access_type: str, objs: Value = None) -> None:
    """Remove a grant or denial of `accessType` from the user or group `userId`."""
    get_session().revoke(user_id, _validate_permission_scope(access_type, objs))


@builtin
def set_max_job_priority(user_id: str, max_priority: int) -> None:
    """Limit the priority of the runs of `userId` to `maxPriority`."""
    get_session().set_max_job_priority(user_id, max_priority)


@builtin
def set_max_job_parallelism(user_id: str, max_parallelism: int) -> None:
    """Limit the parallelism of the runs of `userId` to `maxParallelism`."""
    get_session().set_max_job_parallelism(user_id, max_parallelism)


@builtin
def get_user_access(user_ids: Value = None, final_access: bool = False) -> Table:
    """Return the groups, permissions and limits of `userIds`. With `finalAccess`, include inherited permissions."""
    accounts = {account.name: account for account in get_session().accounts()}
    names = _parse_names(user_ids, "userIds") or [get_session().whoami()]
    if unknown := [name for name in names if name not in accounts]:
        raise Error(f"There is no user '{unknown[0]}' that you may see.")

    def get_permission_state(user: Account, permission: str) -> str:
        principals = [user, *(accounts[group] for group in user.groups if final_access)]
        if not user.is_admin and any(permission in principal.denied for principal in principals):
            return "deny"
        return "allow" if user.is_admin or any(permission in principal.granted for principal in principals) else "none"

    return build_table(
        (accounts[name] for name in names),
        {
            "userId": (STRING, lambda user: user.name),
            "groups": (STRING, lambda user: ",".join(sorted(user.groups))),
            "isAdmin": (BOOL, lambda user: user.is_admin),
            "MANAGE_JOBS": (STRING, lambda user: get_permission_state(user, "MANAGE_JOBS")),
            "PURGE_JOBS": (STRING, lambda user: get_permission_state(user, "PURGE_JOBS")),
            "MAX_JOB_PRIORITY": (INT, lambda user: user.max_priority),
            "MAX_PARALLELISM": (INT, lambda user: user.max_parallelism),
        },
    )


def _parse_names(value: Value, name: str) -> list[str]:
    return [] if value is None else as_strings(value, name)


def _validate_permission_scope(permission: str, objects: Value) -> str:
    if permission.endswith("_JOBS") and _parse_names(objects, "objs") not in ([], ["*"]):
        raise Error(f"{permission} covers all jobs, and cannot be limited to some.")
    return permission
