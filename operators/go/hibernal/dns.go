package hibernal

import (
	"encoding/binary"
	"errors"
	"io"
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"
)

var errNoSuchName = errors.New("no such name")

// answerQuery answers one DNS query that comes over a stream, as Go's resolver sends them.
func answerQuery(stream io.ReadWriter, lookUp func(name string) ([]netip.Addr, error)) error {
	var size uint16
	if err := binary.Read(stream, binary.BigEndian, &size); err != nil {
		return err
	}
	packed := make([]byte, size)
	if _, err := io.ReadFull(stream, packed); err != nil {
		return err
	}
	var parser dnsmessage.Parser
	header, err := parser.Start(packed)
	if err != nil {
		return err
	}
	question, err := parser.Question()
	if err != nil {
		return err
	}

	reply := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: header.ID, Response: true, RecursionAvailable: true},
		Questions: []dnsmessage.Question{question},
	}
	reply.Answers, reply.RCode = records(question, lookUp)
	if packed, err = reply.Pack(); err != nil {
		return err
	}
	_, err = stream.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(packed))), packed...))
	return err
}

func records(
	question dnsmessage.Question, lookUp func(string) ([]netip.Addr, error),
) (found []dnsmessage.Resource, code dnsmessage.RCode) {
	if question.Type != dnsmessage.TypeA && question.Type != dnsmessage.TypeAAAA {
		return nil, dnsmessage.RCodeNotImplemented
	}
	addresses, err := lookUp(question.Name.String())
	if errors.Is(err, errNoSuchName) {
		return nil, dnsmessage.RCodeNameError
	} else if err != nil {
		return nil, dnsmessage.RCodeServerFailure
	}
	header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
	for _, address := range addresses {
		if question.Type == dnsmessage.TypeA && address.Is4() {
			found = append(found, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: address.As4()}})
		} else if question.Type == dnsmessage.TypeAAAA && address.Is6() {
			found = append(found, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: address.As16()}})
		}
	}
	return found, dnsmessage.RCodeSuccess
}
