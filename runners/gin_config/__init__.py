"""What Levodopa adds to gin. Only this package touches gin's private parts."""
