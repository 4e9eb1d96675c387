"""Hosts in network namespaces of their own, joined by a switch that can unplug them. Needs root and iproute2."""

import os
import subprocess


class Network:
    """Nothing of it is in the machine's own namespace, and all of it goes on exit."""

    def __init__(self):
        self._prefix = f"grainflow-{os.getpid()}-"
        self._namespaces = []
        self._switch = None

    def __enter__(self):
        self._switch = self._new_namespace("switch")
        try:
            _ip("-n", self._switch, "link", "add", "bridge", "up", "type", "bridge")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        while self._namespaces:
            _ip("netns", "delete", self._namespaces.pop())

    def _new_namespace(self, name):
        _ip("netns", "add", self._prefix + name)
        self._namespaces.append(self._prefix + name)
        return self._namespaces[-1]

    def add_host(self, name):
        """Returns its address."""
        namespace = self._new_namespace(name)
        address = f"10.0.0.{len(self._namespaces)}"
        _ip("-n", self._switch, "link", "add", "name", name, "up", "type", "veth", "peer", "eth0", "netns", namespace)
        _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        _ip("-n", namespace, "link", "set", "eth0", "up")
        _ip("-n", namespace, "link", "set", "lo", "up")
        self.plug(name)
        return address

    def confine(self, name, *allowed):
        """A firewall: the host sends only the packets that one of these selectors of `ip rule` matches."""
        for selector in allowed:
            _ip("-n", self._prefix + name, "rule", "add", "priority", "1", *selector.split(), "lookup", "main")
        _ip("-n", self._prefix + name, "rule", "add", "priority", "2", "prohibit")

    def release(self, name):
        """Undo `confine`."""
        rules = _ip("-n", self._prefix + name, "rule", "list").splitlines()
        for priority in [priority for rule in rules if (priority := rule.partition(":")[0]) in ("1", "2")]:
            _ip("-n", self._prefix + name, "rule", "delete", "priority", priority)

    def pids(self, name):
        return [int(pid) for pid in _ip("netns", "pids", self._prefix + name).split()]

    def plug(self, name):
        _ip("-n", self._switch, "link", "set", "dev", name, "master", "bridge")

    def unplug(self, name):
        """Its packets vanish, and its own interface stays up, so it is told nothing."""
        _ip("-n", self._switch, "link", "set", "dev", name, "nomaster")

    def command_on(self, name, command):
        return ["ip", "netns", "exec", self._prefix + name, *command]


def _ip(*arguments):
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        raise OSError(f"ip {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout
