"""Driver-side execution of steps: partition planning, phase scheduling, and recovery of lost artifacts."""
