"""What reads, stores, launches and reports. The science is in common.py, models.py and methods.py."""
