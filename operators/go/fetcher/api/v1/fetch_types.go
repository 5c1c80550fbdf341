package v1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// FetchSpec says what to download, and when.
type FetchSpec struct {
	URL string `json:"url"`
	// Authorities, in PEM, are trusted in place of the system's.
	Authorities string `json:"authorities,omitempty"`
	// PeriodSeconds is the time between runs. They fall on its multiples since 1970.
	PeriodSeconds int64 `json:"periodSeconds,omitempty"`
	// DeadlineSeconds is how late a run may start. A later one is missed.
	DeadlineSeconds int64 `json:"deadlineSeconds,omitempty"`
	// TimeZone is the one in which results state their time. The default is the operator's own.
	TimeZone string `json:"timeZone,omitempty"`
}

// FetchStatus counts the runs.
type FetchStatus struct {
	// LastScheduleTime is the time of the last run that was made or missed.
	LastScheduleTime *metav1.Time `json:"lastScheduleTime,omitempty"`
	Runs             int64        `json:"runs"`
	Missed           int64        `json:"missed"`
	// Error is why the last run failed, if it did.
	Error string `json:"error,omitempty"`
}

// Fetch downloads a URL on a schedule, and keeps the digest of each of the last results in a ConfigMap.
type Fetch struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   FetchSpec   `json:"spec"`
	Status FetchStatus `json:"status,omitzero"`
}

// FetchList is a list of Fetches.
type FetchList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Fetch `json:"items"`
}

// DeepCopy returns a copy that shares nothing.
func (f *Fetch) DeepCopy() *Fetch {
	copied := *f
	f.ObjectMeta.DeepCopyInto(&copied.ObjectMeta)
	copied.Status.LastScheduleTime = f.Status.LastScheduleTime.DeepCopy()
	return &copied
}

// DeepCopyObject is part of [runtime.Object].
func (f *Fetch) DeepCopyObject() runtime.Object {
	return f.DeepCopy()
}

// DeepCopyObject is part of [runtime.Object].
func (l *FetchList) DeepCopyObject() runtime.Object {
	copied := &FetchList{TypeMeta: l.TypeMeta, ListMeta: *l.ListMeta.DeepCopy()}
	for index := range l.Items {
		copied.Items = append(copied.Items, *l.Items[index].DeepCopy())
	}
	return copied
}
