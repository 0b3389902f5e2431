"""What every layer needs: errors, files, fingerprints, progress and facts about this machine."""
