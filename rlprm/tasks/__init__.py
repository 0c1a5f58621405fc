"""Problems: dataset readers, generators and answer checking."""
