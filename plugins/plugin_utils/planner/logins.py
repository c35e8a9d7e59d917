"""What to do when Ansible cannot run a module on a host. Its own errors name no remedy."""

from __future__ import annotations

import re

OLD_PYTHON = "Its Python is older than 3.9. Install a newer one, and name it in ansible_python_interpreter."
PROXY = (
    "This is the provider's SSH proxy, which carries neither commands nor files. Rent a pod with a public "
    "address, expose its TCP port 22, and use the line that is shown as `SSH over exposed TCP`."
)
REMEDIES = {
    "must have a tty": (
        "Its sudoers has `requiretty`. Add `Defaults:USER !requiretty` for the SSH user, or run with "
        "`-e ansible_pipelining=false`, which is slower and puts secrets in a temporary file on the host."
    ),
    "waiting for privilege escalation prompt": (
        "If it has sudo-rs, as Ubuntu has from 25.10, Ansible does not know its prompt: set "
        "ansible_become_exe=sudo.ws for it."
    ),
    "(?i)missing sudo password|a password is required|interactive authentication is required": (
        "Its sudo wants a password. Pass -K. With sudo-rs, as on Ubuntu from 25.10, also set "
        "ansible_become_exe=sudo.ws."
    ),
    "not in the sudoers|not allowed to execute|I'm afraid I can't do that": (
        "The SSH user may not use sudo. Set ansible_user to one that may, or to root."
    ),
    "sudo: (command )?not found": "It has no sudo. Install it, or set ansible_user=root.",
    "doesn't support PTY": PROXY,
    "open terminal failed": (
        "Its login starts tmux even for a command. On Vast, `touch ~/.no_auto_tmux` there; elsewhere, start "
        "it from .bashrc only in interactive shells."
    ),
    r"port (?!22\b)\d+: Connection (refused|timed out)": (
        "A rented container gets another port when it is reset. Copy its ssh line into "
        "`wiretrain init --force`, or correct ansible_port."
    ),
    "Host key verification failed": (
        "Its SSH key is unknown or has changed, as after a reset. `wiretrain init --force`, or a login with "
        "ssh, shows what to do."
    ),
    "Please login as the user": "Set ansible_user to the user that it names.",
    "Too many authentication failures": (
        "Your agent offers too many keys. Give the host an IdentityFile and `IdentitiesOnly yes` in your SSH "
        "configuration."
    ),
    r"Permission denied \(": "Set ansible_user to the account that holds your key, such as ubuntu.",
    "password has expired|Password change required": "Log in once with ssh, and change the password.",
    r"requires Python 3\.|'type' object is not subscriptable|future feature annotations": OLD_PYTHON,
    r"interpreter .* was not found|python[\d.]*: (command )?(not found|No such file)": (
        "It has no Python there. Install python3, 3.9 or later, or correct ansible_python_interpreter."
    ),
}


def remedy(error: str) -> str | None:
    return next((text for words, text in REMEDIES.items() if re.search(words, error)), None)
