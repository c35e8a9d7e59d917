"""Names that the images, the containers and the inventory must agree on."""

DOMAIN = "lab.example"
SERVICES = f"services.{DOMAIN}"
REGISTRY = f"{SERVICES}:5000"
SSH_USER = "lab"
