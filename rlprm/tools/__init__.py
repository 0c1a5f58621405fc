"""What a policy can call, and running its calls safely."""
