"""What the modules do on a host. It runs as root, on Python 3.9 or later, with `docker` and `wg`."""
