"""A site in a process: devices and a scheduler, over real sockets."""
