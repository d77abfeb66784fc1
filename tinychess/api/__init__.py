"""The functions behind the commands. They connect the packages, and neither print nor exit."""
