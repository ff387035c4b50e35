"""A record as text, HTML, pictures, a live dashboard and exports."""
