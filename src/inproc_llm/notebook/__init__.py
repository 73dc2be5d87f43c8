"""What Jupyter needs: HTML for results, live views of streams, and prompt interrupts."""
