"""The mathematics of compression: calibration statistics, factorisers, budget allocation and recovery."""
