"""One pod's settings, and those of each of its containers, put to the checks."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

import attrs

from ...formats.compose.nodes import Node
from ...formats.place import Place
from ..checks import Checks, is_unconfined_type
from . import values
from .objects import Defaults

_CONTAINERS = {
    "initContainers": "init container",
    "containers": "container",
    "ephemeralContainers": "ephemeral container",
}
_NAMESPACES = {"hostPID": "PID", "hostNetwork": "network", "hostIPC": "IPC", "hostUsers": "user"}
_EITHERS_KEYS = (
    *("runAsUser", "runAsGroup", "runAsNonRoot", "seccompProfile", "appArmorProfile", "seLinuxOptions"),
    "windowsOptions",
)
_PODS_KEYS = (
    *_EITHERS_KEYS,
    *("fsGroup", "fsGroupChangePolicy", "supplementalGroups", "supplementalGroupsPolicy", "sysctls"),
    "seLinuxChangePolicy",
)
_CONTAINERS_KEYS = (
    *_EITHERS_KEYS,
    *("allowPrivilegeEscalation", "capabilities", "privileged", "procMount", "readOnlyRootFilesystem"),
)
_PROFILES = ("RuntimeDefault", "Localhost", "Unconfined")
_APPARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"
_LIMITS = (("memory", "memory", "512Mi"), ("CPU", "cpu", "1"))
_SET_USER = "`runAsUser: 10001` in `securityContext`"
_SET_SECCOMP = "Set `seccompProfile: {type: RuntimeDefault}` in `securityContext`."


@attrs.frozen
class Pod:
    checks: Checks
    metadata: Node
    spec: Node
    defaults: Defaults

    def check(self) -> None:
        _check_keys(self.checks, self.spec["securityContext"], _PODS_KEYS)
        for key, kind in _NAMESPACES.items():
            if values.flag(self.spec[key]):
                self.checks.namespace(self.spec[key].place, kind, "host", f"Set `{key}: false`.")
        self._check_volumes()
        self._check_token()
        if runtime := self.spec["runtimeClassName"]:
            message = f"The runtime class {values.text(runtime)} may add a wall, which was not counted."
            self.checks.report.note(runtime.place, message)
        for key, role in _CONTAINERS.items():
            for node in self.spec[key].sequence():
                subject = f"{role} {values.text(node['name'])} of {self.checks.subject}"
                container = _Container(Checks(self.checks.report, subject), self, node)
                container.check()
                if key != "ephemeralContainers":  # which cannot have any
                    container.check_limits()

    @property
    def has_own_users(self) -> bool:
        return values.flag(self.spec["hostUsers"]) is False

    def _check_volumes(self) -> None:
        parts: dict[str, set[str]] = {}
        for container in (node for key in _CONTAINERS for node in self.spec[key].sequence()):
            for mount in container["volumeMounts"].sequence():
                parts.setdefault(values.text(mount["name"]), set()).add(values.setting(mount["subPath"]))
        for volume in self.spec["volumes"].sequence():
            if path := volume["hostPath"]["path"]:
                for part in sorted(parts.get(values.text(volume["name"]), {""})):
                    check_host_path(self.checks, path, part)

    def _check_token(self) -> None:
        def found(place: Place, fix: str) -> None:
            message = (
                f"The token of the service account {name} is mounted, and gives its rights in the cluster."
            )
            self.checks.found("engine-socket", "medium", place, message, fix)

        key = "automountServiceAccountToken"
        name = values.text(self.spec["serviceAccountName"] or self.spec["serviceAccount"]) or "default"
        deciding = self.spec[key] or self.defaults.tokens.get(name) or self.spec[key]
        if values.flag(deciding) is not False:
            found(deciding.place, f"Set `{key}: false`, unless the pod needs the API.")
        for volume in self.spec["volumes"].sequence():
            for source in volume["projected"]["sources"].sequence():
                # With an audience, it is meant for another service.
                if (token := source["serviceAccountToken"]) and not token["audience"]:
                    found(token.place, "Remove it, unless the pod needs the API.")


@attrs.frozen
class _Container:
    checks: Checks
    pod: Pod
    node: Node

    def check(self) -> None:
        own = self.node["securityContext"]
        _check_keys(self.checks, own, _CONTAINERS_KEYS)
        self._check_user()
        for key, node in ("privileged", own["privileged"]), ("hostProcess", self._host_process()):
            if values.flag(node):
                self.checks.privileged(node.place, f"`{key}`")
        added, dropped = (own["capabilities"][key].sequence() for key in ("add", "drop"))
        self.checks.capabilities(
            [(item.place, values.setting(item)) for item in added],
            map(values.setting, dropped),
            "`capabilities.add`",
        )
        if (proc := own["procMount"]) and values.choice(proc, "Default", "Unmasked") == "Unmasked":
            if self.pod.has_own_users:
                message = "/proc is not masked, which `hostUsers: false` makes up for."
                self.checks.report.note(proc.place, message)
            else:
                self.checks.unmasked(proc.place, "Remove `procMount`, or set `hostUsers: false`.")
        self._check_seccomp()
        self._check_mac()

    def _inherited(self, key: str) -> Node:
        """The container's own setting, else the pod's. An absent one has the container's place."""
        own = self.node["securityContext"][key]
        return own or self.pod.spec["securityContext"][key] or own

    def _host_process(self) -> Node:
        own, pods = (
            n["securityContext"]["windowsOptions"]["hostProcess"] for n in (self.node, self.pod.spec)
        )
        return own or pods

    def _check_user(self) -> None:
        user, forbids_root = self._inherited("runAsUser"), self._inherited("runAsNonRoot")
        outside = " On the host that is an ordinary user." * self.pod.has_own_users
        if user and values.is_zero_id(user):
            self.checks.root(user.place, f"The user is 0, so the code runs as root.{outside}", _SET_USER)
        elif not user and not values.flag(forbids_root):
            message = (
                f"No user is set, so the code runs as root, unless the image sets another user.{outside}"
            )
            self.checks.root(forbids_root.place, message, _SET_USER)

    def _check_seccomp(self) -> None:
        if not (profile := self._inherited("seccompProfile")):
            message = "No seccomp profile is set, so there is none, unless the kubelet has seccompDefault."
            self.checks.found("seccomp", "medium", profile.place, message, _SET_SECCOMP)
        elif (kind := values.choice(profile["type"], *_PROFILES)) == "Unconfined":
            self.checks.without_seccomp(profile["type"].place, _SET_SECCOMP)
        elif kind == "Localhost":
            message = (
                f"The seccomp profile {values.text(profile['localhostProfile'])} is a file of the node's."
            )
            fix = "Check that its defaultAction denies, or use RuntimeDefault."
            self.checks.undetermined(profile["type"].place, message, fix)

    def _check_mac(self) -> None:
        annotation = self.pod.metadata["annotations"][_APPARMOR_ANNOTATION + values.text(self.node["name"])]
        profile = self._inherited("appArmorProfile")
        # The older annotation gives way to the container's own field, but not to the pod's.
        if annotation and not self.node["securityContext"]["appArmorProfile"]:
            if values.setting(annotation) == "unconfined":
                self.checks.without_mac(annotation.place, "AppArmor", "Remove this annotation.")
        elif profile and values.choice(profile["type"], *_PROFILES) == "Unconfined":
            self.checks.without_mac(profile["type"].place, "AppArmor", "Set `type: RuntimeDefault`.")
        label = self._inherited("seLinuxOptions")["type"]
        if is_unconfined_type(values.setting(label)):
            self.checks.without_mac(label.place, "SELinux", "Remove `type` from `seLinuxOptions`.")

    def check_limits(self) -> None:
        for kind, key, example in _LIMITS:
            own = self.node["resources"]["limits"][key]
            containers = own or self.pod.defaults.limits.get(key)
            if not any(
                map(values.is_positive, filter(None, (containers, self.pod.spec["resources"]["limits"][key])))
            ):
                self.checks.no_limit(own.place, kind, f"Set `{key}: {example}` in `resources.limits`.")


def check_host_path(checks: Checks, path: Node, beneath: str = "") -> None:
    """The path is a node's, so this machine's links say nothing of it."""
    source = f"{values.setting(path).rstrip('/')}/{beneath}" if beneath else values.setting(path)
    if not checks.mount(path.place, source, local=False):
        checks.report.note(path.place, f"The node's {source} is mounted. What it holds is not known.")


def _check_keys(checks: Checks, context: Node, known: Sequence[str]) -> None:
    for key, node in context.mapping().items():
        if key not in known:
            near = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
            fix = (
                f"Did you mean `{near[0]}`?"
                if near
                else "Check whether it belongs to the pod or a container."
            )
            checks.undetermined(node.place, f"The audit does not know the key {key!r} here.", fix)
