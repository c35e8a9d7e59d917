"""A router's NAT and filter."""

from .site import Site


def render_firewall(site: Site) -> str:
    forwards = [
        f"udp dport {outer} dnat to {site.address(host)}:{inner}"
        for outer, (host, inner) in site.forward.items()
    ]
    if site.ssh == "forwarded":
        forwards += [
            f"tcp dport {site.ssh_port(host)} dnat to {site.address(host)}:22" for host in site.hosts
        ]
    # An unsolicited packet that got through `input` would leave a conntrack entry behind. That would take the
    # port which the NAT should preserve towards its sender, and so defeat hole punching.
    return f"""
table ip router {{
    chain prerouting {{
        type nat hook prerouting priority dstnat
        {"; ".join(f"iifname eth0 fib daddr type local {rule}" for rule in forwards)}
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        oifname eth0 masquerade {"fully-random" if site.nat == "random" else ""}
    }}
    chain input {{
        type filter hook input priority filter; policy drop
        ct state established,related accept
        iifname lo accept
        icmp type echo-request accept
        tcp dport 22 accept
    }}
    chain forward {{
        type filter hook forward priority filter; policy drop
        ct state established,related accept
        ct status dnat accept
        iifname lan accept
    }}
}}
"""
