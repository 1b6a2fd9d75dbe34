"""All that is known of earlier formats: their records, their columns and their pickles."""
