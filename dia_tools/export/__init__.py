"""Reports for the TNS, the MPC and the AAVSO, and tables for other programs."""
