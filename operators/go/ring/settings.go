package main

import (
	"errors"
	"fmt"
	"strconv"
	"time"
)

const (
	maxHeapMiB     = 2048
	maxRequeueSecs = 365 * 24 * 60 * 60
)

// settings are what the environment asks of the operator.
type settings struct {
	inNamespace  string
	outNamespace string
	heapMiB      int
	requeue      time.Duration // zero for never
}

func readSettings(getenv func(string) string) (settings, error) {
	var problems []error
	namespace := func(name string) string {
		if getenv(name) == "" {
			problems = append(problems, fmt.Errorf("%s is not set; set it to a namespace", name))
		}
		return getenv(name)
	}
	number := func(name string, limit int) int {
		text := getenv(name)
		if text == "" {
			return 0
		}
		value, err := strconv.Atoi(text)
		if err != nil || value < 0 || value > limit {
			problems = append(problems, fmt.Errorf("%s is %q; set it to a whole number from 0 to %d", name, text, limit))
		}
		return value
	}
	read := settings{
		inNamespace:  namespace("IN_NAMESPACE"),
		outNamespace: namespace("OUT_NAMESPACE"),
		heapMiB:      number("HEAP_MIB", maxHeapMiB),
		requeue:      time.Duration(number("REQUEUE_SECS", maxRequeueSecs)) * time.Second,
	}
	return read, errors.Join(problems...)
}
