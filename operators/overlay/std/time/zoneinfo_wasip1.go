package time

import "syscall"

// The build embeds the time zone database, since a device may have none.
var platformZoneSources []string

func initLocal() {
	localLoc.name = "UTC"
	name, _ := syscall.Getenv("TZ")
	if name != "" && name[0] == ':' {
		name = name[1:]
	}
	if name == "" {
		return
	}
	if zone, err := loadLocation(name, platformZoneSources); err == nil {
		localLoc = *zone
	}
}
