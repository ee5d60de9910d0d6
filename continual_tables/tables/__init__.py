"""From flags to a plan, and from its runs to a report."""
