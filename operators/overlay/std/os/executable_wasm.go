package os

// A module is no file that it can see, but programs take their name from this.
func executable() (string, error) {
	return "/" + Args[0], nil
}
