"""Which signal to trust, measured on a frozen policy's rollouts before any RL is paid for."""
