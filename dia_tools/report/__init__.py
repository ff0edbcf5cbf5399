"""HTML reports and DS9 regions for visual vetting of candidates."""
