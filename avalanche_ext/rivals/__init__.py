"""The methods that STIL and OSN are measured against. They use only public names, as a user's method would."""
