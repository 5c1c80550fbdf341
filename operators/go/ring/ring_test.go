package main

import (
	"strings"
	"testing"
	"time"
)

func settingsWith(name, value string) (settings, error) {
	environment := map[string]string{"IN_NAMESPACE": "a", "OUT_NAMESPACE": "b", "HEAP_MIB": "3"}
	environment[name] = value
	return readSettings(func(name string) string { return environment[name] })
}

func TestSettingsComeFromTheEnvironment(t *testing.T) {
	read, err := settingsWith("REQUEUE_SECS", "20")
	if want := (settings{"a", "b", 3, 20 * time.Second}); err != nil || read != want {
		t.Fatalf("got %+v, %v", read, err)
	}
}

func TestABadSettingIsNamed(t *testing.T) {
	for _, bad := range [][2]string{
		{"IN_NAMESPACE", ""}, {"OUT_NAMESPACE", ""}, {"HEAP_MIB", "-1"}, {"HEAP_MIB", "2049"}, {"REQUEUE_SECS", "5s"},
	} {
		if _, err := settingsWith(bad[0], bad[1]); err == nil || !strings.Contains(err.Error(), bad[0]) {
			t.Errorf("%s=%q gives %v", bad[0], bad[1], err)
		}
	}
}

func TestOneFlippedBitDamagesTheBallast(t *testing.T) {
	subject := newBallast(1)
	if len(subject.bytes) != 1<<20 || !subject.intact() {
		t.Fatal("a new ballast is not a whole, intact MiB")
	}
	subject.bytes[len(subject.bytes)-1] ^= 1
	if subject.intact() {
		t.Fatal("the damage went unnoticed")
	}
}
