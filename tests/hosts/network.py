"""A network made of namespaces. None of its nodes has a route to the real machine or beyond."""

import itertools

from tests.support import Job, output, run


class Node:
    def __init__(self, address=None):
        owner = Job("unshare", "--net", "sh", "-c", "ip link set lo up && echo && read _")
        owner.line()
        self.pid, self.address = owner.pid, address
        # Put it before a command to run that here.
        self.prefix = ["nsenter", f"--net=/proc/{owner.pid}/ns/net"]

    def ip(self, *commands):
        output(run(*self.prefix, "ip", "-batch", "-", input="\n".join(commands)))


class Network:
    def __init__(self):
        self._switch, self._numbers = Node(), itertools.count(1)
        self._switch.ip("link add lan type bridge", "link set lan up")
        self.here = self.add()

    def add(self):
        node = self._wire(self._switch, f"10.0.0.{next(self._numbers)}")
        self.plug_in(node)
        return node

    def add_behind(self, gateway):
        """Only the gateway can reach it, and it reaches only the gateway."""
        node = self._wire(gateway, "10.1.0.2")
        gateway.ip(f"address add 10.1.0.1/24 dev to{node.pid}")
        return node

    def _wire(self, other, address):
        node = Node(address)
        port = f"to{node.pid}"
        other.ip(f"link add {port} type veth peer eth0 netns {node.pid}", f"link set {port} up")
        node.ip(f"address add {address}/24 dev eth0", "link set eth0 up")
        return node

    def separate(self, *nodes):
        """Packets between them vanish, as at a firewall."""
        self._switch.ip(*(f"link set to{e.pid} type bridge_slave isolated on" for e in nodes))

    def unplug(self, node):
        """All its packets vanish, so neither end of a connection is told."""
        self._switch.ip(f"link set to{node.pid} nomaster")

    def plug_in(self, node):
        self._switch.ip(f"link set to{node.pid} master lan")
