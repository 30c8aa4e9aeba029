"""What every use of several ranks needs: agreement between them, and FSDP2."""
