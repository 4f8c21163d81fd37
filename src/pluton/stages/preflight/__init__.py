"""What stages use to check their inputs and to estimate their workloads, without torch."""
