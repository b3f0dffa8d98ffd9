"""The machines that libraries are built for."""
